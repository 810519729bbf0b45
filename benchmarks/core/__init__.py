"""What every benchmark is made of: its description, the device, timers and records."""
