import promptlab.course.sliders as sliders


def test_sliders_appear_only_in_a_live_notebook_and_change_the_answer(make_dial, monkeypatch):
    displayed = []
    monkeypatch.setattr(sliders, "display", displayed.append)
    arguments = (make_dial(), {"question": "Why?"}, {"a": (0, 2)})
    sliders.show_sliders(*arguments, max_new_tokens=8)
    assert not displayed
    monkeypatch.setattr(sliders, "is_live_notebook", lambda: True)
    sliders.show_sliders(*arguments, max_new_tokens=8)
    text_box, slider, output = displayed[0].children
    before = output.value
    slider.value = 2
    assert output.value != before
    text_box.value = ""
    assert "no text" in output.value
