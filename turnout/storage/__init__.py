"""Files on disk: atomic writes, locks, encryption, backups and downloaded copies."""
