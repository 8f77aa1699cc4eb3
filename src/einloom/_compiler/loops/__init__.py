"""Moving work out of scans."""
