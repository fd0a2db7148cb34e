"""ABRA's domain and class experts."""
