"""Which tokens of a chat are learnt, whatever its template does."""
