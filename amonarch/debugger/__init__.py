"""The controller's side of debugging: sessions, consoles, stall reports and traces."""
