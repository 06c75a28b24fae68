// hipRTC declares all that this header would.
