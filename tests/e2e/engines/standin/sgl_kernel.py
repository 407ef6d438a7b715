"""SGLang always imports its kernels, whose wheel needs CUDA. These stand in for them, and fail if called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
