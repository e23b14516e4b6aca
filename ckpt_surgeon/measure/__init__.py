"""Quality and speed of a model at work. These modules return data and print nothing."""
