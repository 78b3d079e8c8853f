from turnout.proxy.http_messages import parse_request


def test_an_empty_repeat_of_a_field_adds_nothing_to_its_list():
    fields = b"Connection: upgrade\r\nUpgrade: websocket\r\nUpgrade: \r\n"
    _, request = parse_request(b"GET http://a.test/ HTTP/1.1\r\n" + fields + b"\r\n")
    assert (b"upgrade", b"websocket") in request.for_origin().headers
