"""The part of checking outputs that needs torch: the judge, its tolerance, and the two sides that it compares."""
