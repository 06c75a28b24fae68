"""What the commands are made of. The library never imports any of it."""
