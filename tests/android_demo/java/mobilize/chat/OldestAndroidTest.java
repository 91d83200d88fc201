package mobilize.chat;

import static org.junit.Assert.assertEquals;

import mobilize.support.Known;
import mobilize.support.Phone;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.GraphicsMode;
import org.robolectric.shadows.ShadowToast;

/** Android 8, with an APK that has its bundle inside. */
@RunWith(RobolectricTestRunner.class)
@GraphicsMode(GraphicsMode.Mode.NATIVE)
@Config(sdk = 26, qualifiers = "w360dp-h640dp-xhdpi")
public class OldestAndroidTest {
    @Test
    public void theEmbeddedModelThinksCallsAndAnswers() throws Exception {
        Phone.setRam(4L << 30);
        try (Screen screen = new Screen().ready()) {
            screen.send(Known.chat("tool").getJSONObject(0).getString("message"), true);
            assertEquals("Each of you pays €41.33, tip included. 🍝", Screen.text(screen.last(R.id.answer)));
            screen.shoot("android-8");
            screen.tap(screen.last(R.id.copy));
            assertEquals("Copied", ShadowToast.getTextOfLatestToast());
        }
    }
}
