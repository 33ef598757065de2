"""Says where a trace's elapsed time went: `timeline` measures it, `idle` explains the gaps, `findings` sums it up."""
