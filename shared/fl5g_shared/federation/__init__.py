"""What a station and its coordinator say to each other, and the station's part in a round."""
