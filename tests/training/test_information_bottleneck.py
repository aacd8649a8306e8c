import copy

import pytest
import torch
from torch.testing import assert_close

import robustkernels as rk
from robustkernels.models import SmallCNN, logits_and_features
from robustkernels.training import Diversity, FastStep, InformationBottleneck


def test_a_step_updates_on_the_adversarial_batch_and_then_on_the_clean_one(resnet, batch):
    x, y = batch
    student, twin = copy.deepcopy(resnet), copy.deepcopy(resnet)
    method = InformationBottleneck(resnet, eps=0.1, beta=2.0, temperature=0.5)
    torch.manual_seed(1)
    method.step(student, torch.optim.SGD(student.parameters(), 0.1), x, y)

    torch.manual_seed(1)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    reference = logits_and_features(resnet.eval(), x)[1].detach()
    for images in (FastStep(0.1, step_size=0.125)(twin, x, y), x):
        logits, features = logits_and_features(twin, images)
        optimizer.zero_grad()
        rk.reference.information_bottleneck_loss(
            logits, y, features, reference, beta=2.0, temperature=0.5
        ).backward()
        optimizer.step()
    assert_close(student.state_dict(), twin.state_dict())


def test_a_multi_exit_student_adds_the_kl_to_the_diversity_loss(multi_exit, batch):
    x, y = batch
    method = InformationBottleneck(multi_exit, beta=2.0, loss=Diversity())
    _, clean_loss = method.losses(multi_exit, x, y)
    features = [logits_and_features(model, x)[1] for model in (multi_exit, method.teacher)]
    diversity = rk.reference.ensemble_diversity_loss(multi_exit.branches(x), y)
    assert_close(clean_loss, diversity + 2 * rk.reference.feature_kl(*features))


def test_the_teacher_stays_frozen_even_when_it_is_its_own_student(resnet, batch):
    before = copy.deepcopy(resnet.state_dict())
    method = InformationBottleneck(resnet)
    rk.fit(resnet, batch, method=method, epochs=1, progress=False)
    assert_close(method.teacher.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(resnet.stem[0].weight, before["stem.0.weight"])


def test_a_student_takes_the_teachers_weights_once_and_only_if_asked():
    teacher, student = SmallCNN(), SmallCNN()
    InformationBottleneck(teacher, from_teacher=False).prepare(student)
    assert not torch.equal(student.classifier.bias, teacher.classifier.bias)
    method = InformationBottleneck(teacher)
    method.prepare(student)
    assert_close(student.state_dict(), teacher.state_dict(), rtol=0, atol=0)
    torch.nn.init.zeros_(student.classifier.bias)
    method.prepare(student)
    assert not student.classifier.bias.any()


def test_beta_lowers_the_held_out_kl(digits):
    torch.manual_seed(0)
    teacher = SmallCNN((1, 8, 8))
    rk.fit(teacher, digits.train, epochs=3, lr=0.01, progress=False)

    def divergence(beta):
        student, method = SmallCNN((1, 8, 8)), InformationBottleneck(teacher, eps=0.1, beta=beta)
        rk.fit(student, digits.train, method=method, epochs=2, lr=0.003, progress=False)
        features = (logits_and_features(m, digits.test.images)[1] for m in (student, teacher))
        return rk.feature_kl(*features)

    assert divergence(10) < divergence(0) / 2


def test_a_student_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="pass from_teacher=False"):
        InformationBottleneck(SmallCNN()).prepare(SmallCNN(widths=(4, 8)))


@pytest.mark.parametrize(
    ("settings", "shift", "message"),
    [
        ({"eps": -0.1}, 0, "eps must be finite and not negative"),
        ({"eps": 8}, 0, "did you mean 8/255"),
        ({"step_size": -1}, 0, "step_size must be finite and not negative"),
        ({}, -0.5, r"rk\.models\.Normalize"),
    ],
)
def test_an_attack_that_does_not_fit_the_images_is_refused(resnet, batch, settings, shift, message):
    with pytest.raises(ValueError, match=message):
        method = InformationBottleneck(resnet, **settings)
        rk.fit(resnet, (batch[0] + shift, batch[1]), method=method, epochs=1, progress=False)
