from prefixgate.internal.runtime.outage import MAX_CAUSES, Outage


def test_each_cause_is_news_once_in_an_outage():
    outage = Outage()
    causes = ["down", "down", "refused", "down", "refused"]
    assert [outage.is_news(cause) for cause in causes] == [True, False, True, False, False]
    outage.end()
    assert outage.is_news("down")


def test_a_cause_that_reads_differently_each_time_does_not_fill_the_log():
    outage = Outage()
    assert sum(outage.is_news(f"reset by port {n}") for n in range(100)) == MAX_CAUSES
