"""Taking any request on any reconciler: a standby answers reads, and forwards the rest."""
