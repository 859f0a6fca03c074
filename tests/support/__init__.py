"""What the end-to-end tests share. `api` and `server` are cheap to import; the rest load torch."""
