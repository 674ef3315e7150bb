"""Converting between Gymnasium's spaces and the rows of numbers that networks use."""
