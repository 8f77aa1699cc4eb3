"""What a concrete tensor holds: its dtype, its memory, and the layout or block format of that memory."""
