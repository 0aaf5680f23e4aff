"""A captured call, and how it is launched and, if it must stop, finished."""
