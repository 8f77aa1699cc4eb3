"""Back ends. The reference interpreter needs no package here: it is `replay`, outside a trace."""
