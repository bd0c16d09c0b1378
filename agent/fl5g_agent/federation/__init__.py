"""A station's part in the federation. Only the trainer's modules import Flower."""
