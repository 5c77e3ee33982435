"""One reader for each source format. A reader returns `Examples`, which `data.splitting` then splits."""
