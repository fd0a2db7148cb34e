"""Plans, and carrying them out in bounded memory on threads, devices and ranks."""
