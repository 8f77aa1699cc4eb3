"""Devices. `device.py` says what one offers, `registry.py` finds one by name, and each back end is a folder."""
