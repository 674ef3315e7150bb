"""From other libraries' files to Corral's."""
