"""Model descriptions, their stored weights, and the decoder that all hardware shares."""
