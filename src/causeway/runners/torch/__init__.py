"""What the runners that use PyTorch share: devices, transfers and sampling."""
