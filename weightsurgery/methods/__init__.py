"""One typed call for each command, which builds a plan; and what carries plans out."""
