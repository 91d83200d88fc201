package mobilize.chat;

import static mobilize.chat.Screen.text;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotSame;
import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.app.Activity;
import android.app.AlertDialog;
import android.app.Application;
import android.content.ClipboardManager;
import android.content.Intent;
import android.graphics.Color;
import android.graphics.Insets;
import android.net.Uri;
import android.text.Spanned;
import android.text.TextUtils;
import android.view.View;
import android.view.ViewGroup;
import android.view.WindowInsets;
import android.widget.EditText;
import android.widget.ScrollView;
import android.widget.Switch;
import android.widget.TextView;
import android.widget.Toolbar;
import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import mobilize.support.Known;
import mobilize.chat.State.Phase;
import mobilize.support.Phone;
import org.junit.Before;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.GraphicsMode;
import org.robolectric.shadows.ShadowAlertDialog;

/** The Activity on Android 15's own views and graphics, with the real runtime behind it. */
@RunWith(RobolectricTestRunner.class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
@Config(sdk = 35, qualifiers = "w393dp-h760dp-xhdpi")
public class ActivityTest {
    private Application app;

    @Before
    public void newPhone() throws Exception {
        app = RuntimeEnvironment.getApplication();
        Phone.setRam(8L << 30);
        Files.deleteIfExists(pushed());
    }

    private Path pushed() {
        return Path.of(app.getString(R.string.pushed_folder), app.getString(R.string.bundle_name));
    }

    private Screen launch(String bundle) throws Exception {
        Files.createSymbolicLink(pushed(), Known.bundle(bundle).toPath());
        return new Screen();
    }

    private static String dinner() throws Exception {
        return Known.chat("tool").getJSONObject(0).getString("message");
    }

    @Test
    public void aRealModelChatsInTheLight() throws Exception {
        try (Screen screen = launch("smol").ready()) {
            assertFalse(screen.view(R.id.action).isEnabled());
            assertFalse(screen.view(R.id.think).isShown());
            assertEquals("SmolLM2-135M-Instruct · CPU", screen.<Toolbar>view(R.id.toolbar).getSubtitle());
            screen.shoot("empty");
            screen.send("In one short sentence, what is the capital of France?", false);
            assertTrue(text(screen.last(R.id.answer)).contains("Paris"));
            screen.send("Write one sentence about the sea.", false);
            assertTrue(text(screen.last(R.id.stats)).matches("[0-9.]+ tokens/s · first token in [0-9.]+ s"));
            assertEquals(
                    screen.controller.state().contextTokens() + " / 8,192 tokens", text(screen.view(R.id.context)));
            assertEquals("", text(screen.view(R.id.input)));
            assertTrue(Color.luminance(screen.shoot("light").getPixel(2, 400)) > 0.9);
        }
    }

    @Test
    @Config(qualifiers = "+night")
    public void aThoughtFoldsAboveTheCallAndTheAnswerInTheDark() throws Exception {
        try (Screen screen = launch("puppet").ready()) {
            assertFalse(screen.<Switch>view(R.id.think).isChecked());
            screen.send(dinner(), true);
            assertEquals("Thought", text(screen.last(R.id.fold)));
            assertEquals("", text(screen.last(R.id.thought)));
            screen.tap(screen.last(R.id.fold));
            assertTrue(text(screen.last(R.id.thought)).startsWith("Add 12% to the bill"));
            assertEquals("calculator(184.50 * 1.12 / 5) → 41.328", text(screen.last(R.id.calls)));
            assertEquals("Each of you pays €41.33, tip included. 🍝", text(screen.last(R.id.answer)));
            assertTrue(screen.last(R.id.thought).getBottom() <= screen.last(R.id.answer).getTop());

            screen.tap(screen.last(R.id.copy));
            CharSequence copied = app.getSystemService(ClipboardManager.class).getPrimaryClip().getItemAt(0).getText();
            assertEquals(Known.chat("tool").getJSONObject(0).getString("answer"), copied.toString());
            screen.send("Thanks!", false);
            assertFalse(screen.last(R.id.fold).isShown());
            assertTrue(Color.luminance(screen.shoot("dark").getPixel(2, 400)) < 0.1);
        }
    }

    @Test
    public void aReplyOutlivesARotationAndStopsOnATap() throws Exception {
        try (Screen screen = launch("talker").ready()) {
            screen.begin("Hi", false);
            screen.<EditText>view(R.id.input).setText("A draft");
            Activity upright = screen.life.get();
            screen.rotate("w760dp-h393dp-land-xhdpi");
            assertNotSame(upright, screen.life.get());
            assertEquals("Stop the reply", screen.view(R.id.action).getContentDescription());
            assertEquals("A draft", text(screen.view(R.id.input)));
            screen.tap(screen.view(R.id.action));
            screen.ready();
            assertTrue(text(screen.last(R.id.stats)).startsWith("Stopped"));
            screen.shoot("landscape");
            screen.begin("Again", false);
            assertEquals(2, screen.turns().getChildCount());
        }
    }

    @Test
    public void closingInMidReplyKeepsTheChatForTheNextLaunch() throws Exception {
        try (Screen screen = launch("talker").ready()) {
            screen.begin("Hi", false);
        }
        try (Screen screen = new Screen().ready()) {
            assertEquals("Hi", text(screen.last(R.id.message)));
            assertTrue(text(screen.last(R.id.stats)).startsWith("Stopped"));
            screen.begin("Again", false);
            assertFalse(text(screen.last(R.id.answer)).isEmpty());
        }
    }

    @Test
    public void anActivityThatIsDestroyedLateLeavesTheNextOneWorking() throws Exception {
        Screen first = launch("puppet").ready();
        first.life.get().finish();
        first.life.pause();
        try (Screen screen = new Screen().ready()) {
            first.life.stop().destroy();
            screen.send("One?", true);
            assertEquals("First.", text(screen.last(R.id.answer)));
        }
    }

    @Test
    public void aFullContextSaysSoAndOffersANewChat() throws Exception {
        try (Screen screen = launch("short").ready()) {
            screen.send("Hi", false);
            assertEquals("256 / 256 tokens", text(screen.view(R.id.context)));
            assertTrue(text(screen.view(R.id.notice_text)).startsWith("The context of 256 tokens is full."));
            screen.shoot("full");
            screen.tap(screen.view(R.id.notice_new_chat));
            screen.until(state -> state.turns.isEmpty());
            assertEquals(0, screen.turns().getChildCount());
            assertFalse(screen.view(R.id.notice).isShown());
        }
    }

    @Test
    public void theMenusNewChatAsksFirst() throws Exception {
        try (Screen screen = launch("puppet").ready()) {
            screen.send("One?", true);
            screen.menu(R.id.new_chat);
            screen.tap(ShadowAlertDialog.getLatestAlertDialog().getButton(AlertDialog.BUTTON_NEGATIVE));
            screen.send("Two?", false);
            assertEquals("Second.", text(screen.last(R.id.answer)));
            screen.menu(R.id.new_chat);
            screen.tap(ShadowAlertDialog.getLatestAlertDialog().getButton(AlertDialog.BUTTON_POSITIVE));
            screen.until(state -> state.turns.isEmpty());
            assertTrue(screen.view(R.id.empty).isShown());
        }
    }

    @Test
    public void theInputStaysAboveTheKeyboardAndTheTextFollowsUntilScrolledAway() throws Exception {
        try (Screen screen = launch("short").ready()) {
            screen.send("Hi\n".repeat(30), false);
            View root = screen.view(R.id.screen);
            ScrollView transcript = screen.view(R.id.transcript);
            WindowInsets.Builder insets = new WindowInsets.Builder()
                    .setInsets(WindowInsets.Type.systemBars(), Insets.of(0, 48, 0, 40))
                    .setInsets(WindowInsets.Type.displayCutout(), Insets.of(30, 0, 0, 0));
            root.dispatchApplyWindowInsets(insets.setInsets(WindowInsets.Type.ime(), Insets.of(0, 0, 0, 600)).build());
            screen.settle();
            int[] place = new int[2];
            screen.view(R.id.action).getLocationInWindow(place);
            assertTrue(place[1] + screen.view(R.id.action).getHeight() <= root.getHeight() - 600);
            screen.view(R.id.toolbar).getLocationInWindow(place);
            assertEquals(List.of(30, 48), List.of(place[0], place[1]));
            assertTrue(transcript.canScrollVertically(-1) && !transcript.canScrollVertically(1));

            transcript.scrollTo(0, 10);
            root.dispatchApplyWindowInsets(insets.setInsets(WindowInsets.Type.ime(), Insets.NONE).build());
            screen.settle();
            assertEquals(10, transcript.getScrollY());
            assertEquals(40, root.getPaddingBottom());
        }
    }

    @Test
    public void withNoModelItAsksForOneAndTakesItFromThePicker() throws Exception {
        try (Screen screen = new Screen()) {
            screen.until(state -> state.phase == Phase.WAITING);
            assertTrue(text(screen.view(R.id.notice_text)).contains("Copy puppet.litertlm to this phone"));
            screen.<EditText>view(R.id.input).setText("Hi");
            assertFalse(screen.view(R.id.action).isEnabled());
            screen.shoot("no-model");
            pick(screen, new File(System.getProperty("bundles"), "known.json"));
            screen.until(state -> state.notice == State.Notice.PICK_FAILED && state.phase == Phase.WAITING);
            assertTrue(text(screen.view(R.id.notice_text)).contains("not a LiteRT-LM bundle"));
            pick(screen, Known.bundle("puppet"));
            screen.ready().send("One?", true);
            assertEquals("First.", text(screen.last(R.id.answer)));
        }
    }

    private static void pick(Screen screen, File file) {
        screen.tap(screen.view(R.id.notice_pick));
        Intent asked = shadowOf(screen.life.get()).getNextStartedActivityForResult().intent;
        assertEquals(Intent.ACTION_OPEN_DOCUMENT, asked.getAction());
        shadowOf(screen.life.get()).receiveResult(asked, Activity.RESULT_OK, new Intent().setData(Uri.fromFile(file)));
    }

    @Test
    public void aSmallPhoneIsWarnedAndAMissingGpuIsReported() throws Exception {
        Phone.setRam(64_000_000);
        try (Screen screen = launch("gpu")) {
            screen.until(state -> state.phase == Phase.WAITING);
            assertTrue(text(screen.view(R.id.notice_text)).matches("This model may not fit.\n.* 0.03 GB."));
            screen.shoot("low-ram");
            screen.tap(screen.view(R.id.notice_load));
            screen.ready();
            assertTrue(text(screen.view(R.id.notice_text)).startsWith("The GPU can't run this model here"));
            Toolbar toolbar = screen.view(R.id.toolbar);
            assertTrue(toolbar.getSubtitle().toString().endsWith("CPU"));
            assertTrue(toolbar.getMenu().findItem(R.id.use_gpu).isVisible());
            assertFalse(toolbar.getMenu().findItem(R.id.use_gpu).isChecked());
            screen.shoot("no-gpu");
        }
    }

    @Test
    public void everyControlHasALabelAndIsLargeEnoughToTap() throws Exception {
        RuntimeEnvironment.setFontScale(1.6f);
        try (Screen screen = launch("puppet").ready()) {
            screen.send(dinner(), true);
            screen.shoot("large-text");
            assertEquals(7, controls(screen.view(R.id.screen))); // new chat, menu, fold, copy, input, think, send
        }
    }

    private int controls(View view) {
        int count = 0;
        for (int i = 0; view instanceof ViewGroup group && i < group.getChildCount(); i++) {
            count += controls(group.getChildAt(i));
        }
        boolean selectable = view instanceof TextView text && !(view instanceof EditText) && text.isTextSelectable();
        if (!view.isShown() || !view.isClickable() || selectable) {
            return count;
        }
        CharSequence own =
                view instanceof TextView text ? text instanceof EditText ? text.getHint() : text.getText() : "";
        assertFalse(view.toString(), TextUtils.isEmpty(view.getContentDescription()) && TextUtils.isEmpty(own));
        assertTrue(view.toString(), view.getHeight() >= 48 * app.getResources().getDisplayMetrics().density);
        return count + 1;
    }

    @Test
    public void markdownLosesOnlyItsMarks() {
        Spanned shown =
                (Spanned) Markdown.render("## Sum\n**Use** `a*b`:\n```py\nx = 2**3 # **c**\n```\n2**3 + 4**5, `");
        assertEquals("Sum\nUse a*b:\nx = 2**3 # **c**\n2**3 + 4**5, `", shown.toString());
        assertEquals(4, shown.getSpans(0, shown.length(), Object.class).length);
        assertEquals("这是重要的", Markdown.render("这是**重要**的").toString());
        // A desktop's \w covers only ASCII, and Android's every script. The pattern must not depend on that.
        assertFalse(Markdown.MARKED.pattern().replace("[\\s\\S]", "").matches("(?s).*\\\\[wWdDsSbB].*"));
        assertEquals("x\n".repeat(50_000), Markdown.render("```\n" + "x\n".repeat(50_000)).toString());
    }
}
