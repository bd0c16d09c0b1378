"""The way to the stations: the gateway, and Flower's processes behind it."""
