"""`fit`: choosing a scheme for each part of a model, so that it loses least within a budget.

The folder is not called `fit`, because that is the name of the public function.

    fit            all the steps below, in order
    choices        what each unit may become, and its bytes and time there, from the headers
    budget         the limits on those
    samples        which windows of the text serve for rounding, for measuring, and for the final score
    measurements   the file that keeps what each choice costs
    sensitivity    the run that measures that, with its `trials` of the choices, its `gradients` and its `noise`
    solver         the cheapest choices within the limits
    baselines      what they are held against
    recipe         the passes that build them
"""
