package edgelm.chat

import kotlin.test.Test
import kotlin.test.assertEquals

class LabelsTest {
    @Test
    fun `a footnote has the ending and the speed`() {
        val turn = Turn(Prompt("Hi"))
        assertEquals("", turn.footnote)
        assertEquals("Stopped", turn.copy(ending = Ending.STOPPED).footnote)
        assertEquals(
            "Cut short · Read 37 tokens at 171.8/s · Wrote 8 at 30.0/s",
            turn.copy(ending = Ending.FULL, speed = Speed(37, 171.82, 8, 30.0)).footnote,
        )
    }

    @Test
    fun `a problem keeps the cause, without codes and source lines`() {
        val trace = "Status Code: 13. Message: INTERNAL: ERROR: [runtime/executor/llm.cc:12]\n└ ERROR: [litert/model.h:3]\n└ No kernel"
        assertEquals("It failed. (No kernel)", withDetail("It failed.", RuntimeException(trace)))
        assertEquals("It failed.", withDetail("It failed.", RuntimeException("NOT_FOUND: ")))
        assertEquals("It failed.", withDetail("It failed.", RuntimeException()))
    }
}
