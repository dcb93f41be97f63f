"""What can go wrong with a device. Each message names the cause and the remedy."""


class DeviceUnavailableError(RuntimeError):
    """This machine cannot run the device that was asked for."""


class KernelFaultError(RuntimeError):
    """A kernel failed. As on a GPU, the error comes from a later wait, not from the launch."""


class OutOfDeviceMemoryError(RuntimeError):
    """An allocation failed. What was allocated before it is unharmed."""
