"""From the text of PTX to the instructions of the engine."""
