"""Finding, reading, checking, planning, caching and sampling cases."""
