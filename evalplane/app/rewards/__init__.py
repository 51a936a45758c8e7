"""What a server and a notebook share in serving rewards."""
