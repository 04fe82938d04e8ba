"""What needs the machine: NVRTC, the disk cache, the FFI handlers and the device query."""
