"""Export of a fitted estimator to ONNX."""

from typing import TYPE_CHECKING

from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.estimators.tasks import Classifier, Regressor

if TYPE_CHECKING:
    import onnx


def to_onnx(model: EnsembleEstimator) -> "onnx.ModelProto":
    """Return an ONNX model with the predictions of a fitted model of ``Tree`` or ``Linear`` learners.

    The input ``X`` takes the numeric columns as float64, with NaN for a missing value. Categorical
    columns, if any, are passed as strings to a second input, ``categories``. A classifier's outputs are
    ``label``, ``probabilities`` and ``scores``, with the shapes of ``predict``, ``predict_proba`` and
    ``decision_function``. A regressor's output is ``prediction``. A model that was fitted with an offset
    has a last input, ``offset``, of shape (n_rows, 1), or (n_rows, n_classes) for more than two classes.

    The graph computes any derived features itself. A word score of a text column raises ValueError.

    Examples
    --------
    >>> from stagewise import AdaBoostClassifier, to_onnx
    >>> model = AdaBoostClassifier().fit([[1.0], [2.0], [3.0], [4.0]], ["no", "no", "yes", "yes"])
    >>> [output.name for output in to_onnx(model).graph.output]
    ['label', 'probabilities', 'scores']
    """
    if not isinstance(model, Classifier | Regressor):
        raise TypeError(
            f"to_onnx takes a fitted stagewise classifier or regressor, not {type(model).__name__}."
        )
    ensemble = model.get_ensemble()
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'Export to ONNX needs the onnx package. Install it with: pip install "stagewise[onnx]"'
        ) from error
    from stagewise.model.onnx.ensemble import add_scores
    from stagewise.model.onnx.graph import Graph
    from stagewise.model.onnx.inputs import add_inputs, get_input_metadata
    from stagewise.model.onnx.outputs import add_classifier_outputs, add_regressor_output

    graph, metadata = Graph(type(model).__name__), get_input_metadata(model.schema_)
    scores = add_scores(graph, add_inputs(graph, model.schema_), ensemble)
    if model.uses_offset_:
        scores = graph.add("Add", scores, graph.add_input("offset", "float64", len(ensemble.baseline)))
    if isinstance(model, Classifier):
        transforms = [model.get_logit_transform(len(model)), model.get_decision_transform(len(model))]
        metadata |= add_classifier_outputs(graph, scores, model.classes_, model.is_multilabel_, transforms)
    else:
        add_regressor_output(graph, scores, model.get_prediction_transform())
    return graph.build_model(metadata)
