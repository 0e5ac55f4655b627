"""The only code that calls torch.distributed or touches streams and events."""
