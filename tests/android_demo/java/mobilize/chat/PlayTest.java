package mobilize.chat;

import static mobilize.chat.Screen.text;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import android.content.res.AssetManager;
import android.widget.ProgressBar;
import android.widget.Toolbar;
import java.io.File;
import java.nio.file.Files;
import java.util.concurrent.CountDownLatch;
import mobilize.chat.engine.ChatController;
import mobilize.chat.engine.Known;
import mobilize.chat.engine.State.Phase;
import org.junit.Before;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.GraphicsMode;

/** The APKs that bundletool makes of `mobilize app --aab --system ... --tools none --greedy`. */
@RunWith(RobolectricTestRunner.class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
@Config(sdk = 35, qualifiers = "w393dp-h760dp-xhdpi")
public class PlayTest {
    private ChatApplication app;

    @Before
    public void newPhone() {
        app = (ChatApplication) RuntimeEnvironment.getApplication();
        ActivityTest.setRam(8L << 30);
    }

    /** As Android does with the installed splits of an app. */
    static void installPacks() throws Exception {
        for (File pack : new File(System.getenv("PACKS")).listFiles()) {
            AssetManager.class.getMethod("addAssetPath", String.class)
                    .invoke(RuntimeEnvironment.getApplication().getAssets(), pack.getPath());
        }
    }

    @Test
    public void theModelIsAssembledFromItsPacksAndIsTheProductsOwnBot() throws Exception {
        installPacks();
        ChatController controller = app.controller();
        CountDownLatch seen = new CountDownLatch(1);
        try (Screen screen = new Screen(() -> {
            if (controller.state().phase == Phase.ASSEMBLING && controller.state().percent > 50) {
                Known.await(seen);
            }
        })) {
            int percent = screen.until(state -> state.phase == Phase.ASSEMBLING && state.percent > 50).percent;
            String notice = text(screen.view(R.id.notice_text));
            int shown = screen.<ProgressBar>view(R.id.notice_progress).getProgress();
            screen.shoot("assembling");
            seen.countDown();
            assertTrue(notice, notice.matches("Setting up the model.* takes \\W*[1-9][0-9.]* MB\\W* of storage."));
            assertEquals(percent, shown);

            screen.ready().send("Who are you?", false);
            assertEquals("The baker.", text(screen.last(R.id.answer)));
            assertFalse(screen.<Toolbar>view(R.id.toolbar).getMenu().findItem(R.id.pick).isVisible());
        }
        File copy = new File(app.getNoBackupFilesDir(), "model.litertlm");
        assertEquals(-1, Files.mismatch(copy.toPath(), Known.bundle("hot puppet").toPath()));
        try (Screen screen = new Screen().ready()) { // The system message leads the saved chat too.
            screen.send("Open today?", true);
            assertEquals("Until six.", text(screen.last(R.id.answer)));
        }
    }

    @Test
    public void withoutItsPacksItSaysWhatToDo() throws Exception {
        try (Screen screen = new Screen()) {
            screen.until(state -> state.phase == Phase.WAITING);
            assertTrue(text(screen.view(R.id.notice_text)).endsWith("didn't come with the app. Install the app again."));
            assertFalse(screen.view(R.id.notice_pick).isShown());
        }
    }
}
