"""What ranks do together: agree, sum, vote, and route rows to their owners. It knows no front."""
