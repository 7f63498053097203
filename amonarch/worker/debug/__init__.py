"""Looking into a worker: pdb, interrupts, the watchdog and tracing."""
