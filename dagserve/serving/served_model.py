"""A served `Model`, with all its signatures and versions."""

from collections.abc import Mapping
from typing import Any

import attrs

from dagserve.backends.choices import DEFAULT_SIGNATURE
from dagserve.models.model import Model
from dagserve.models.offers import Offer, Signature
from dagserve.serving.endpoint import PREDICT, Answer, Endpoint, Inference
from dagserve.serving.faults import Fault, Status
from dagserve.serving.formed_calls import Arguments
from dagserve.serving.results import tensors_of
from dagserve.serving.served import PLATFORM, Served
from dagserve.serving.served_step import StepEndpoint
from dagserve.serving.tensors import as_tensor
from dagserve.steps.step import Options, Step
from dagserve_ext.routing import Address


def model_in(step: Step[..., Any]) -> Model | None:
    inner = step.step if isinstance(step, Options) else step
    return inner if isinstance(inner, Model) else None


class ModelEndpoint(Endpoint):
    """One signature, of the version `number` or else of whichever is current when a call arrives."""

    def __init__(self, step: Step[..., Any], signature: Signature, number: int | None, is_default: bool) -> None:
        self.step, self.inputs, self.outputs = step, signature.inputs, signature.outputs
        self.signature, self.method, self.version = signature.name, signature.method or PREDICT, signature.version
        self.required, self.tensor_names = list(signature.inputs), signature.tensor_names
        self._addresses = [Address(number, None if is_default else signature.name, checks) for checks in (False, True)]

    def arguments(self, inference: Inference) -> Arguments:
        return (self._addresses[inference.checks_shapes], inference.inputs), {}

    def answer(self, result: Any) -> Answer:
        signature, outputs = result
        if len(signature.outputs) == 1:
            (name,) = signature.outputs
            return Answer({name: as_tensor(name, outputs)}, signature.version)
        return Answer({name: as_tensor(name, output) for name, output in outputs.items()}, signature.version)


class StandInEndpoint(Endpoint):
    """A model that a test has overridden. Inputs go by the model's names, which the stand-in need not know."""

    def __init__(self, step: Step[..., Any], like: Endpoint) -> None:
        self.step, self.inputs, self.required, self.outputs = step, like.inputs, like.required, like.outputs
        self.signature, self.method, self.version = like.signature, like.method, like.version

    def arguments(self, inference: Inference) -> Arguments:
        inputs = inference.inputs
        return (list(inputs.values()), {}) if len(inputs) == 1 else ((), inputs)

    def answer(self, result: Any) -> Answer:
        return Answer(tensors_of(result, *list(self.outputs)[:1]), self.version)


@attrs.frozen
class _Menu:
    """The endpoints of one version."""

    endpoints: Mapping[str, Endpoint]
    default: Endpoint | None
    causes: Mapping[str, str] = attrs.Factory(dict)
    platform: str = PLATFORM


class ServedModel(Served):
    def __init__(self, name: str, step: Step[..., Any], model: Model) -> None:
        self.name, self.step, self._model, self._door = name, step, model, model._door
        self._seen: tuple[Any, Any, dict[int | None, _Menu]] = (None, None, {})
        self._token = object()
        model._offer_to(self._token)
        self._menus()

    @property
    def platform(self) -> str:
        return self._menus()[None].platform

    @property
    def versions(self) -> list[int]:
        return sorted(number for number in self._menus() if number is not None)

    def signatures(self, version: int | None = None, label: str | None = None) -> Mapping[str, Endpoint]:
        return self._menu(version, label).endpoints

    def endpoint(self, version: int | None = None, label: str | None = None, signature: str | None = None) -> Endpoint:
        menu = self._menu(version, label)
        endpoint = menu.endpoints.get(signature) if signature else menu.default
        if endpoint is not None:
            return endpoint
        if signature and signature in menu.causes:
            problem = f"cannot run its signature {signature!r}: {menu.causes[signature]}"
        else:
            problem = f"has no signature {signature or DEFAULT_SIGNATURE!r}; it has {list(menu.endpoints)}"
        raise Fault(f"{self.name!r} {problem}", Status.FAILED_PRECONDITION)

    def close(self) -> None:
        self._model._withdraw_from(self._token)

    def _menu(self, version: int | None, label: str | None) -> _Menu:
        if label is not None:
            labels = self._model.live_options.labels
            if label not in labels:
                raise Fault(f"{self.name!r} has no label {label!r}; it has {list(labels)}", Status.NOT_FOUND)
            version = labels[label]
        menu = self._menus().get(version)
        if menu is None:
            raise Fault(f"{self.name!r} has no version {version}; it serves {self.versions}", Status.NOT_FOUND)
        return menu

    def _menus(self) -> dict[int | None, _Menu]:
        """By number, and the current one under `None`. A model that has closed keeps those that it last had."""
        service, stand_in = self._door.share.service, self._door.stand_in
        seen_offers, seen_stand_in, menus = self._seen
        offers = seen_offers if service is None else service.details.versions.runner.offers
        if (offers is not seen_offers or stand_in is not seen_stand_in) and (offers or stand_in):
            if offers:
                menus = {number: self._describe_version(offer, number) for number, offer in offers.items()}
                menus[None] = self._describe_version(next(iter(offers.values())), None)
            if stand_in:
                like = next(iter(menus[None].endpoints.values())) if offers else StepEndpoint(stand_in)
                menus = self._describe_stand_in(like)
            self._seen = offers, stand_in, menus
        return menus

    def _describe_version(self, offer: Offer, number: int | None) -> _Menu:
        endpoints = {
            each.name: ModelEndpoint(self.step, each, number, each is offer.default) for each in offer.signatures
        }
        default = None if offer.default is None else endpoints[offer.default.name]
        return _Menu(endpoints, default, offer.causes, offer.platform)

    def _describe_stand_in(self, like: Endpoint) -> dict[int | None, _Menu]:
        endpoint = StandInEndpoint(self.step, like)
        numbers = [None, endpoint.version, *self._model.live_options.labels.values()]
        return dict.fromkeys(numbers, _Menu({endpoint.signature: endpoint}, endpoint))
