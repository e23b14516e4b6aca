"""`fit`: choosing a scheme for each part of a model, so that it loses least within a budget.

choices       what each unit may become, and its bytes there, from the headers
budget        the limits on those bytes
measuring     what each choice costs, as `runtime.sensitivity` estimates it
measurements  the file that keeps those costs
solver        the cheapest choices within the limits
steps         the passes that build them, and their recipe
comparisons   the curve of cost against size, and the fixed recipes
fitting       all of these in order
"""
