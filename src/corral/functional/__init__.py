"""Pure tensor maths. Nothing here holds state, and no loss is reduced."""
