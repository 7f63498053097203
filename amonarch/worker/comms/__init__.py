"""What workers say to each other: connections, collectives and transfers."""
