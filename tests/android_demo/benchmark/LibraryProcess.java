package mobilize.chat.benchmark;

import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;

/** A WorkerProcess with an Android around it, which the library needs. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class LibraryProcess {
    @Test
    public void serve() throws Exception {
        WorkerProcess.run(RuntimeEnvironment.getApplication());
    }
}
