"""The keys of control algorithms. Configs only hold and validate values, and import no torch."""
