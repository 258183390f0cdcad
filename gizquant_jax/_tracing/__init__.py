"""Running an unmodified function while following its weights to where they are multiplied."""
