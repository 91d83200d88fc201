package mobilize.chat;

import static mobilize.chat.Screen.text;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.app.AlertDialog;
import android.content.res.AssetManager;
import android.widget.EditText;
import android.widget.ProgressBar;
import android.widget.Toolbar;
import java.io.File;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import mobilize.support.Known;
import mobilize.chat.State.Phase;
import mobilize.support.Phone;
import mobilize.support.Server;
import org.json.JSONObject;
import org.junit.Before;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.ConscryptMode;
import org.robolectric.annotation.GraphicsMode;
import org.robolectric.shadows.ShadowAlertDialog;
import org.robolectric.shadows.ShadowToast;

/** The APKs that bundletool makes of `mobilize app --aab --system ... --tools none --greedy`, with both URLs. */
@RunWith(RobolectricTestRunner.class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
@ConscryptMode(ConscryptMode.Mode.OFF)
@Config(sdk = 35, qualifiers = "w393dp-h760dp-xhdpi")
public class PlayTest {
    @Rule public final Server server = new Server(Integer.parseInt(System.getenv("REPORT_PORT")));
    private ChatApplication app;

    @Before
    public void newPhone() {
        app = (ChatApplication) RuntimeEnvironment.getApplication();
        Phone.setRam(8L << 30);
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
        try (Screen screen = new Screen().ready()) { // The system message leads the saved chat too.
            screen.send("Open today?", true);
            assertEquals("Until six.", text(screen.last(R.id.answer)));
        }
    }

    @Test
    public void aReplyIsReportedOnlyOnceTheUserAgreesAndThePolicyOpens() throws Exception {
        installPacks();
        server.files.put("report", new byte[0]);
        try (Screen screen = new Screen().ready()) {
            assertTrue(text(screen.view(R.id.empty_text)).endsWith("unless you report a reply."));
            screen.send("Who are you?", false);
            screen.tap(screen.last(R.id.report));
            screen.tap(ShadowAlertDialog.getLatestAlertDialog().getButton(AlertDialog.BUTTON_NEGATIVE));
            server.faults.add(request -> request.head(302, "Location: " + server.url("report")));
            assertTrue(report(screen).startsWith("The report can't be sent."));
            assertTrue(report(screen).startsWith("Your report was sent."));
            screen.shoot("reported");
            assertEquals(2, server.requests.size());
            JSONObject sent = new JSONObject(server.requests.get(1).body);
            assertEquals(
                    List.of("puppet", "Who are you?", "The baker.", "Rude 😠"),
                    List.of(sent.get("model"), sent.get("message"), sent.get("answer"), sent.get("comment")));

            screen.menu(R.id.privacy);
            assertEquals("https://example.com/p?a=1&b=%20", shadowOf(app).getNextStartedActivity().getDataString());
        }
    }

    private static String report(Screen screen) throws Exception {
        ShadowToast.reset();
        screen.tap(screen.last(R.id.report));
        AlertDialog dialog = ShadowAlertDialog.getLatestAlertDialog();
        dialog.<EditText>findViewById(R.id.comment).setText("Rude 😠");
        screen.tap(dialog.getButton(AlertDialog.BUTTON_POSITIVE));
        Known.waitUntil(() -> {
            screen.settle();
            return ShadowToast.getTextOfLatestToast() != null;
        });
        return ShadowToast.getTextOfLatestToast();
    }

    @Test
    public void withoutItsPacksItSaysWhatToDo() throws Exception {
        try (Screen screen = new Screen()) {
            screen.until(state -> state.phase == Phase.WAITING);
            assertTrue(text(screen.view(R.id.notice_text)).contains("didn't come with the app. Install the app again"));
            assertFalse(screen.view(R.id.notice_pick).isShown());
        }
    }
}
