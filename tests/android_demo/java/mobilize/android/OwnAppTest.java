package mobilize.android;

import static org.junit.Assert.assertTrue;

import android.app.Activity;
import android.content.res.AssetManager;
import java.io.File;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.Robolectric;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;

/** The app of test_gradle.py, as R8 left it. So this may name none of the library's classes. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class OwnAppTest {
    @Test
    public void itsChatRuns() throws Exception {
        for (File pack : new File(System.getenv("PACKS")).listFiles()) {
            AssetManager.class.getMethod("addAssetPath", String.class)
                    .invoke(RuntimeEnvironment.getApplication().getAssets(), pack.getPath());
        }
        Class<? extends Activity> main = Class.forName("org.bakery.MainActivity").asSubclass(Activity.class);
        String shown = Robolectric.buildActivity(main).setup().get().getTitle().toString();
        assertTrue(shown, shown.matches("(?s).*Paris.*\\{\"capital\": ?\"Paris\"}\\|true true"));
    }
}
