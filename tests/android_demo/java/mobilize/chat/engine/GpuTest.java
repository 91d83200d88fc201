package mobilize.chat.engine;

import static org.junit.Assert.assertEquals;

import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;

/** On software Vulkan. */
public final class GpuTest {
    @Rule public final TemporaryFolder folder = new TemporaryFolder();

    @Test
    public void theGpuGetsTheBundlesCapAndNotItsOwn() throws Exception {
        Running app = new Running(folder.getRoot(), Known.bundle("gpu"), null, 0, 1L << 40);
        State state = app.open();
        assertEquals(state.detail, Backend.GPU, state.backend);
        state = app.send("7".repeat(4350), false);
        assertEquals(Turn.Status.FULL, state.turns.get(0).status);
        assertEquals(4400, state.contextTokens());
        app.after(app.controller::close);
    }
}
