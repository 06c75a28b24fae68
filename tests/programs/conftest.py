from binding.conftest import _seed, any_device, compiler, kernel_device  # noqa: F401
